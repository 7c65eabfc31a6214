"""`ferry sweep`: a few calls over many shapes, to find where one is out of line."""
