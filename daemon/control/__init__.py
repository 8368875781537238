"""Enrollment and other control requests, shared by the control worker and the command line."""
