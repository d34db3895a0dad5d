"""RTP: codecs, jitter buffer, DTMF events and SRTP. Only `session` uses sockets."""
