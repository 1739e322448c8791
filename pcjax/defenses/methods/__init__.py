"""One module per defense, named after it. `pcjax.defenses` registers them."""
