"""Methods that propose the values of a whole batch on an accelerator. The engine certifies them."""
