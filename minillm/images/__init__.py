"""Pictures and PDFs as people have them. Pillow and PDFium are imported only when there is one to read."""
