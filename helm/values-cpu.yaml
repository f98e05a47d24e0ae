# For a cluster without GPUs. The networks then need more cores, and their batches lie in main memory.
training:
  gpus: 0
  resources:
    requests: {cpu: 4, memory: 12Gi}
    limits: {cpu: 8, memory: 48Gi}
inference:
  gpus: 0
attribution:
  gpus: 0
segmentation:
  gpus: 0
torchserve:
  gpus: 0
