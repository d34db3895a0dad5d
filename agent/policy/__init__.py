"""Access policy, as pure functions with no database, clock or model access.

The service collects the inputs and applies the results. A verification uses, in order:

- `claims`: whether a claim can be accepted, given the failure counts from `lockout`.
- `scoring`: a decision or a request for another round, from scores and check failures.
- `finalisation`: revalidation against current state, failure accounting and audio retention.
"""
