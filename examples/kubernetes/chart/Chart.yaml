apiVersion: v2
name: rdmashim
description: RDMA and GPUDirect for unmodified pods, under a policy
type: application
version: 0.5.0
appVersion: 0.5.0
kubeVersion: ">=1.30.0-0"
