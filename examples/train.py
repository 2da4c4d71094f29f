#!/usr/bin/env python3
"""Data-parallel training in two processes, with the gradients carried over RDMA verbs.

Each step, both processes compute gradients on their own half of the data, and rank 0 averages them
and updates the model. PyTorch's RPC layer is limited to its verbs transport, so with no RDMA device
the run fails and does not fall back to TCP.

Nothing here knows of rdmashim:

    ./train.py
    LD_PRELOAD=librdmashim.so ./train.py
"""

import argparse
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile

import torch
from torch.distributed import rpc

FEATURES = 16
SAMPLES = 256


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def gradients(rank: int, weights: list[torch.Tensor]) -> tuple[float, list[torch.Tensor]]:
    """The loss and its gradients on one rank's samples of a fixed, smooth function."""
    model = make_model()
    for parameter, weight in zip(model.parameters(), weights):
        parameter.data = weight
    inputs = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(rank))
    targets = inputs[:, :1] - 2 * torch.tanh(inputs[:, 1:2])
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    return loss.item(), list(torch.autograd.grad(loss, list(model.parameters())))


def train(steps: int) -> None:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        weights = [parameter.detach() for parameter in model.parameters()]
        remote = rpc.rpc_async("rank1", gradients, args=(1, weights))
        (our_loss, ours), (their_loss, theirs) = gradients(0, weights), remote.wait()
        for parameter, our, their in zip(model.parameters(), ours, theirs):
            parameter.grad = (our + their) / 2
        optimizer.step()
        if step % 5 == 0 or step == steps - 1:
            print(f"step {step:3}  loss {(our_loss + their_loss) / 2:.4f}", flush=True)


def work(rank: int, meeting_file: str, steps: int) -> None:
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{meeting_file}", num_worker_threads=2, rpc_timeout=300,
        _transports=["ibv"], _channels=["basic"])
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        train(steps)
    rpc.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description="Train a small model over RDMA verbs.")
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    os.environ.setdefault("TP_SOCKET_IFNAME", "lo")  # for the first handshake only

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=work, args=(rank, f"{folder}/meet", steps), daemon=True)
                 for rank in range(2)]
        for process in ranks:
            process.start()
        # A rank whose peer has failed would wait for it for ever.
        while running := [process for process in ranks if process.exitcode is None]:
            if any(process.exitcode for process in ranks):
                break
            multiprocessing.connection.wait([process.sentinel for process in running])
    return 1 if any(process.exitcode != 0 for process in ranks) else 0


if __name__ == "__main__":
    sys.exit(main())
