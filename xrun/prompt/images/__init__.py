"""From a file, a URL or bytes to the patches and tokens that the engine takes."""
