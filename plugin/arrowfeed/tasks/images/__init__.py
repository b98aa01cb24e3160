"""The jobs of SFT and DPO for data with images."""
