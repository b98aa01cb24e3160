"""Drop-ins for TRL's trainers."""
