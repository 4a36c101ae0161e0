"""Records which files abreast wrote in a folder, so that it deletes and replaces no other."""
