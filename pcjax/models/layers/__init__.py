"""The layers that the networks share. All accept any leading batch axes."""
