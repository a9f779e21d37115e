---
# Set exactly one source: a file on the machine that runs Ansible, or a URL.
etcd_handoff_file: ""
etcd_handoff_url: ""
# The first field of target/dist/etcd-handoff.sha256.
etcd_handoff_sha256: ""
# Flatcar's /usr is read-only.
etcd_handoff_directory: "{{ '/opt/bin' if 'Flatcar' in ansible_facts['os_family'] | default('') else '/usr/local/bin' }}"
