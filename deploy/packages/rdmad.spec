# deploy/packages/build stages the files, and gives this the macros that start with "rdmad_".

# The staged tree is final: nothing is to strip it, or to rewrite its bytecode or its scripts' first lines.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# Older releases cannot read what newer ones compress with by default.
%global _binary_payload w6.gzdio

Name: rdmad
Version: %{rdmad_version}
Release: %{rdmad_revision}
Summary: Resource manager for RDMA on a Linux host
License: LicenseRef-Not-Stated
# Its Python and its libraries are private, so they neither offer nor need anything of the distribution's.
AutoReqProv: no
Requires: glibc >= %{rdmad_glibc}, libibverbs
Requires(post): systemd
Requires(pre): sed
Recommends: libibumad, rdma-core

%description
rdmad shows who holds a host's RDMA resources, tells why a program was refused
one, and checks that the node is fit for jobs. Under "rdmactl run", unmodified
programs live through queues that do not fit and a low memlock limit.

%install
cp -a %{rdmad_stage}/. %{buildroot}
install -D -m 644 %{buildroot}/usr/share/rdmad/config/rdmad.toml %{buildroot}/etc/rdmad/rdmad.toml

%pre
%include %{rdmad_functions}
if [ "$1" = 1 ]; then refuse_beside_make_install; fi

%post
%include %{rdmad_functions}
systemd-sysusers rdmad.conf
if [ "$1" = 1 ]; then enable_service; fi

# Not in the script above, which runs while the old release's files are still there.
%posttrans
%include %{rdmad_functions}
restart_service /usr

%preun
%include %{rdmad_functions}
if [ "$1" = 0 ]; then
  stop_service
  forget_enabling
fi

%postun
%include %{rdmad_functions}
if [ "$1" = 0 ]; then reload_units; fi

%files
%dir /etc/rdmad
%config(noreplace) /etc/rdmad/rdmad.toml
/usr/bin/*
/usr/lib/rdmad
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/rdmad.conf
/usr/share/rdmad
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/rdmad
