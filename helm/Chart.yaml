apiVersion: v2
name: histoaudit
description: Tells whether a pathology model uses real biology or a shortcut
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for sidecars and the sleep action
