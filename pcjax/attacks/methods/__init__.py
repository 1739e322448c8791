"""One module per attack, named after it. `pcjax.attacks` registers and exports them."""
