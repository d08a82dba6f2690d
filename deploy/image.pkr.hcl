# A Deep Learning AMI with the checkout's last commit of dlrt, tuned, and the worker's unit.
#   packer init deploy && packer build -var region=REGION -var source_ami=AMI deploy

packer {
  required_plugins {
    amazon = {
      source  = "github.com/hashicorp/amazon"
      version = "~> 1.3"
    }
  }
}

variable "region" {
  type = string
}

variable "source_ami" {
  type        = string
  description = "One from: dlrt aws ami"
}

variable "amazon_linux" {
  type        = bool
  default     = false
  description = "Whether the source is Amazon Linux, and not Ubuntu."
}

variable "instance_type" {
  type        = string
  default     = "g6.2xlarge"
  description = "To build on. It needs a GPU for the smoke test to prove one."
}

variable "requirements" {
  type        = list(string)
  default     = []
  description = "More packages for pip, which the jobs need."
}

source "amazon-ebs" "dlrt" {
  region        = var.region
  source_ami    = var.source_ami
  instance_type = var.instance_type
  ssh_username  = var.amazon_linux ? "ec2-user" : "ubuntu"
  ami_name      = "dlrt-${formatdate("YYYYMMDD-hhmmss", timestamp())}"

  ssh_clear_authorized_keys                 = true
  temporary_security_group_source_public_ip = true

  launch_block_device_mappings {
    device_name           = var.amazon_linux ? "/dev/xvda" : "/dev/sda1"
    volume_type           = "gp3"
    volume_size           = 100
    throughput            = 500
    delete_on_termination = true
  }

  metadata_options {
    http_tokens                 = "required"
    http_put_response_hop_limit = 2
  }

  # An image of this size can take longer than Packer's default allows.
  aws_polling {
    delay_seconds = 30
    max_attempts  = 240
  }
}

build {
  sources = ["source.amazon-ebs.dlrt"]

  provisioner "shell-local" {
    env    = { CHECKOUT = abspath("${path.root}/..") }
    inline = ["cd \"$CHECKOUT\"", "mkdir -p build", "git archive --output build/dlrt.tar HEAD"]
  }

  provisioner "file" {
    source      = "${path.root}/../build/dlrt.tar"
    destination = "/tmp/dlrt.tar"
    generated   = true
  }

  provisioner "file" {
    content     = "${join("\n", var.requirements)}\n"
    destination = "/tmp/requirements.txt"
  }

  # dlrt comes last, since it is built for the torch that the others leave.
  provisioner "shell" {
    inline = [
      "cloud-init status --wait || true",
      "sudo mkdir -p /opt/dlrt && sudo tar -xf /tmp/dlrt.tar -C /opt/dlrt",
      "sudo /opt/pytorch/bin/python -m pip install --no-cache-dir --requirement /tmp/requirements.txt",
    ]
  }

  provisioner "shell" {
    script          = "${path.root}/provision.sh"
    execute_command = "sudo bash {{ .Path }}"
  }

  provisioner "shell" {
    inline = ["cd / && sudo -H -u dlrt /opt/pytorch/bin/dlrt smoke"]
  }
}
