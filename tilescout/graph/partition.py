def on_npu(work, target):
    return work
