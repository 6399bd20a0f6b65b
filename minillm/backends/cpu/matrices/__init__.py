"""Weight matrices: their packed layout, the store that packs them, and the tiles that compete to multiply them."""
