"""PyKEEN's pipeline, with every default of its TransE but the number of epochs."""

from pykeen.pipeline import pipeline

result = pipeline(
    training="data/wn18rr/train.txt",
    testing="data/wn18rr/test.txt",
    model="TransE",
    epochs=3,
    random_seed=0,
)
result.save_to_directory("saved")
print("mean rank", result.get_metric("mean_rank"))
