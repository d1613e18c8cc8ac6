"""The `record` command: reading scripts, and the page that records them."""
