"""fastai has no script for this. Here are its learner and the settings of its tutorial."""

import pandas
from fastai.collab import CollabDataLoaders, collab_learner

loaders = CollabDataLoaders.from_df(pandas.read_csv("ratings.csv"), seed=0)
learner = collab_learner(loaders, n_factors=50, y_range=(0, 5.5))
learner.fit_one_cycle(2, 5e-3, wd=0.1)
learner.export("learner.pkl")
print("validation loss", learner.validate()[0])
