"""The service layer: recognition and storage combined, for all interfaces."""
