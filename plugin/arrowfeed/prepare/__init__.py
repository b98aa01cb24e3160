"""The pipeline that joins the layers, and its report."""
