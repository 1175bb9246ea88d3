apiVersion: v2
name: shoal
description: Distributed training that keeps going while workers die, join and leave
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
