"""Media processes, which handle calls' audio between the SIP workers and the dialogue server."""
