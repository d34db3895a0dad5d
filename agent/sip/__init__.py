"""SIP message parsing, caller identity, and the configuration of Kamailio."""
