"""Classification of small images: frustum crops and Fashion-MNIST."""
