---
galaxy_info:
  author: The etcd-handoff project
  description: Installs etcd-handoff into a Cluster API node image
  license: Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
