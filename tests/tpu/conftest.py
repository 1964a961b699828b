import jax

# The count is fixed once a backend is in use, so it is set while tests are collected.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
