"""Thin absl commands. Nothing else imports them."""
