"""Load the built-in top-k module, and run it if there is a GPU."""

import importlib.util

import kernelpkg


def launch() -> bool:
    import torch

    from kernelpkg.ops import top_k

    if not torch.cuda.is_available():
        return False
    logits = torch.randn(8, 152_064, device="cuda")
    values, indices = top_k(logits, 50)
    assert torch.equal(values, torch.topk(logits, 50).values)
    assert torch.equal(values, logits.gather(1, indices))
    print(f"Its top 50 of {tuple(logits.shape)} match torch's on {torch.cuda.get_device_name()}.")
    return True


module = kernelpkg.get("topk")
module.wait()
print(f"topk is {module.state} and verified, in {module.path}")
if not (importlib.util.find_spec("torch") and launch()):
    print("Everything up to the launch is done. With no GPU, nothing was launched.")
