# A kubeadm cluster with sluice in place of kube-proxy. Run `make image` first; docs/install.md has the rest.
require "digest"
require "fileutils"
require "securerandom"

WORKERS = Integer(ENV.fetch("SLUICE_WORKERS", "2"))
KUBERNETES = ENV.fetch("SLUICE_KUBERNETES", "1.34")
CONTAINERD = ENV.fetch("SLUICE_CONTAINERD", "2.1.4")
# A box's URL or file, or the name of one that Vagrant has or can find. It needs dnf or apt, and Linux 6.1 or later.
BOX = ENV["SLUICE_BOX"]
DEFAULT_BOXES = {
  "libvirt" => "Rocky-10-Vagrant-Libvirt.latest.x86_64.vagrant.libvirt.box",
  "virtualbox" => "Rocky-10-Vagrant-Vbox.latest.x86_64.vagrant.virtualbox.box",
}.transform_values { |file| "https://dl.rockylinux.org/pub/rocky/10/images/x86_64/#{file}" }
abort "SLUICE_WORKERS is #{WORKERS}: want 0 to 9" unless (0..9).cover?(WORKERS)

# Workers can join only once the control plane is up.
ENV["VAGRANT_NO_PARALLEL"] = "yes"

token_file = File.join(__dir__, ".vagrant", "join-token")
unless File.exist?(token_file)
  FileUtils.mkdir_p(File.dirname(token_file))
  File.write(token_file, "#{SecureRandom.hex(3)}.#{SecureRandom.hex(8)}", perm: 0o600)
end

Vagrant.configure("2") do |config|
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: [".git/", ".tools/", "dist/linux-*/"]
  DEFAULT_BOXES.each do |name, default_box|
    config.vm.provider name do |machine, override|
      box = BOX || default_box
      if box.include?("://") || box.end_with?(".box")
        # Vagrant keeps a box under its name, so another URL needs another name.
        override.vm.box = "sluice-#{Digest::SHA256.hexdigest(box)[0, 12]}"
        override.vm.box_url = box
      else
        override.vm.box = box
      end
      machine.cpus = 2
      machine.memory = 2048
    end
  end

  (0..WORKERS).each do |index|
    name = index.zero? ? "control" : "worker#{index}"
    env = {
      "INDEX" => index, "NETWORK" => "192.168.56", "KUBERNETES" => KUBERNETES, "CONTAINERD" => CONTAINERD,
      "TOKEN" => File.read(token_file),
    }

    config.vm.define name, primary: index.zero? do |node|
      node.vm.hostname = name
      node.vm.network "private_network", ip: "#{env["NETWORK"]}.1#{index}"
      node.vm.provision "packages", type: "shell", path: "deploy/vagrant/packages.sh", env: env
      node.vm.provision "network", type: "shell", path: "deploy/vagrant/network.sh", env: env, run: "always"
      node.vm.provision "kubeadm", type: "shell", path: "deploy/vagrant/kubeadm.sh", env: env
      next unless index.zero?

      admin = { "KUBECONFIG" => "/etc/kubernetes/admin.conf" }
      node.vm.provision "install", type: "shell", inline: "/vagrant/deploy/vagrant/install.sh control", env: admin
      %w[kube-proxy sluice].each do |proxy|
        node.vm.provision proxy, type: "shell", inline: "/vagrant/deploy/switch.sh #{proxy} --all", env: admin, run: "never"
      end
    end
  end
end
