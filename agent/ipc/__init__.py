"""Communication between processes. The SIP worker's Python 3.12 imports this package too."""
