# The files are finished: nothing may strip, split or recompress them.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: kubetide
Version: @VERSION@
Release: 1
Summary: Brings machines into a Kubernetes cluster and takes them out again
License: Apache-2.0
AutoReqProv: no

%description
kubetide takes kubeadm's commands, flags and config files, makes the same
cluster, and works on clusters that kubeadm made. It can be installed beside
kubeadm.

%install
mkdir -p "%{buildroot}"
cp -a "%{_sourcedir}/usr" "%{buildroot}"

%files
%defattr(-,root,root,-)
/usr/bin/kubetide
/usr/share/kubetide
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%dir /usr/share/licenses/kubetide
%license /usr/share/licenses/kubetide/LICENSE
%doc /usr/share/man/man1/*
