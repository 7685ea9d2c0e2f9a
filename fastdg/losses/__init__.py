"""Each loss is a module of its own name: here its checks and choice of back end, and in `_torch`, `_native` and
`fastdg.kernels` its back ends. The three contrastive losses share theirs, under the name `contrast`.
"""
