---
- name: Require one source and its checksum
  ansible.builtin.assert:
    that:
      - (etcd_handoff_file | length > 0) != (etcd_handoff_url | length > 0)
      - etcd_handoff_sha256 is match('^[0-9a-f]{64}$')
    fail_msg: >-
      Set either etcd_handoff_file or etcd_handoff_url, and set etcd_handoff_sha256
      to the 64 hex digits in target/dist/etcd-handoff.sha256.
    quiet: true

- name: Create the directory
  ansible.builtin.file:
    path: "{{ etcd_handoff_directory }}"
    state: directory
    mode: "0755"

- name: Install from a local file
  when: etcd_handoff_file | length > 0
  block:
    - name: Hash the local file
      ansible.builtin.stat:
        path: "{{ etcd_handoff_file }}"
        checksum_algorithm: sha256
        follow: true
      delegate_to: localhost
      become: false
      register: etcd_handoff_source

    - name: Require the pinned checksum
      ansible.builtin.assert:
        that: etcd_handoff_source.stat.checksum | default('') == etcd_handoff_sha256
        fail_msg: >-
          {{ etcd_handoff_file }} has SHA-256 {{ etcd_handoff_source.stat.checksum | default('none (no such file)') }},
          but etcd_handoff_sha256 is {{ etcd_handoff_sha256 }}.
        quiet: true

    - name: Copy the binary
      ansible.builtin.copy:
        src: "{{ etcd_handoff_file }}"
        dest: "{{ etcd_handoff_directory }}/etcd-handoff"
        mode: "0755"

- name: Download the binary
  when: etcd_handoff_url | length > 0
  ansible.builtin.get_url:
    url: "{{ etcd_handoff_url }}"
    checksum: "sha256:{{ etcd_handoff_sha256 }}"
    dest: "{{ etcd_handoff_directory }}/etcd-handoff"
    mode: "0755"

- name: Make it a plugin of clusterctl
  ansible.builtin.file:
    src: etcd-handoff
    dest: "{{ etcd_handoff_directory }}/clusterctl-handoff"
    state: link

- name: Prove that it runs on this architecture
  ansible.builtin.command:
    argv: ["{{ etcd_handoff_directory }}/etcd-handoff", --version]
  changed_when: false
