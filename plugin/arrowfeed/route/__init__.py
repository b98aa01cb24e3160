"""The one route from any source to prepared splits, which every way in takes."""
