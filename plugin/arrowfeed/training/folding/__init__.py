"""Runs a decoder once on each distinct prefix token of a padded batch."""
