"""Every change that dualadam makes to TensorFlow and to both versions of Keras."""
