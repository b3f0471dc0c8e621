"""The nested certificate: the Neyman-Pearson lemma inside each Bellman backup."""
