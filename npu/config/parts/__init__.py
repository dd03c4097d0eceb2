"""The parts that a layer is made of, as the loader and the memory plan see them. Free of torch."""
