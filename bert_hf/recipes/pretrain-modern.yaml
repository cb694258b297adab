# The default: rotary positions, pre-norm, GeGLU, no biases and no dropout, which are also the config's defaults.
# Size, vocabulary, length, optimiser, rate, batch and epochs are chosen for the corpus and the device.
mlm_probability: 0.3
join_lines: true
