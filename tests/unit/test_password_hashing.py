"""The production Argon2 costs, which the other tests replace with minimal ones."""

import argon2

from agent.service import accounts
from tests.support import PASSWORD


def test_production_hash_has_the_rfc_9106_costs(production_hasher, monkeypatch):
    weak_digest = accounts.hash_password(PASSWORD)
    monkeypatch.setattr(accounts, "_HASHER", production_hasher)
    digest = accounts.hash_password(PASSWORD)
    assert argon2.extract_parameters(digest) == argon2.profiles.RFC_9106_LOW_MEMORY
    assert accounts.verify_password(PASSWORD, digest)
    assert accounts.needs_rehash(weak_digest) and not accounts.needs_rehash(digest)
