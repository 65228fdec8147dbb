"""`torch.distributed` support. `inductor_hook` loads each module with the part of torch that it extends."""
