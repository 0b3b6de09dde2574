apiVersion: v2
name: hostler
description: Hands GPUs and other accelerators to pods, as a device plugin or as a DRA driver
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [gpu, accelerator, device-plugin, dra]
