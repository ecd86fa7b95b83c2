"""TIFF, and its dialects: OME-TIFF, ImageJ, Micro-Manager and GeoTIFF."""
