//! Moves a running kubeadm cluster into Cluster API.
