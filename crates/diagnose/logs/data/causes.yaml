# Why a node fails to launch, register or become Ready. signatures.yaml says how each shows in a log.
# Ids are public and never reused. `fatal`: a machine that has it will not join, however long one waits.

- id: L1
  stage: launch
  title: EC2 has no capacity for this type in this zone
  fix: >-
    Allow more instance types, sizes and zones in the NodePool, or on-demand beside Spot.

- id: L2
  stage: launch
  title: An EC2 quota is used up
  fix: >-
    Raise the vCPU or Spot quota of this instance family in Service Quotas.

- id: L3
  stage: launch
  title: The subnet has no free addresses
  fix: >-
    Add subnets to the node class's subnetSelectorTerms, or free addresses in this one.

- id: L4
  stage: launch
  fatal: true
  title: The account lacks the service-linked role for Spot
  fix: >-
    Run: aws iam create-service-linked-role --aws-service-name spot.amazonaws.com

- id: L5
  stage: launch
  fatal: true
  title: IAM or a service control policy denies the launch
  fix: >-
    Grant the denied action to the controller's role, and check the organization's policies. `aws sts
    decode-authorization-message` decodes the reason.

- id: L6
  stage: launch
  title: The instance profile does not exist, or is too new for EC2 to see
  fix: >-
    Create the instance profile or correct its name. A new one takes some seconds to be usable, so try again.

- id: L7
  stage: launch
  fatal: true
  title: The image is gone or no longer shared
  fix: >-
    Select a newer AMI. Amazon makes its Windows AMIs private about four months after their release.

- id: L8
  stage: launch
  fatal: true
  title: The key that encrypts a volume cannot be used
  fix: >-
    Enable the KMS key, and let the launching role use it through EC2 in the key's policy (kms:CreateGrant, Decrypt,
    GenerateDataKeyWithoutPlaintext, ReEncrypt*). Check the account's default EBS key too.

- id: L9
  stage: launch
  fatal: true
  title: A volume is smaller than the image's snapshot
  fix: >-
    Raise volumeSize in blockDeviceMappings to the snapshot's size at least.

- id: L10
  stage: launch
  fatal: true
  title: A security group and the subnet are in different VPCs
  fix: >-
    Narrow securityGroupSelectorTerms and subnetSelectorTerms to the cluster's VPC.

- id: L11
  stage: launch
  fatal: true
  title: The user data is too large
  fix: >-
    Bring the user data under 16 KB: download long scripts at boot, or build them into the image.

- id: L12
  stage: launch
  fatal: true
  title: Tags in instance metadata are on, and forbid the slash in Kubernetes' tag keys
  fix: >-
    Turn instance metadata tags off, in the launch template and in the account's defaults for the region.

- id: B1
  stage: boot
  fatal: true
  title: User data for AL2 runs on an AL2023 image, which has no bootstrap.sh
  fix: >-
    Replace the call of /etc/eks/bootstrap.sh with a NodeConfig document, or set the image family to AL2023 so that
    one is written.

- id: B2
  stage: boot
  fatal: true
  title: nodeadm finds no NodeConfig that it can read
  fix: >-
    Give the NodeConfig its own MIME part of type application/node.eks.aws, and check the boundaries, the YAML,
    apiVersion and kind.

- id: B3
  stage: boot
  fatal: true
  title: The NodeConfig lacks the cluster's name, endpoint, CA or service CIDR
  fix: >-
    Set name, apiServerEndpoint, certificateAuthority and cidr under spec.cluster.

- id: B4
  stage: boot
  title: The node cannot reach the EC2 API
  fix: >-
    Give the subnet a route through a NAT gateway, a public address, or a VPC endpoint for ec2 that admits the node on
    port 443. Behind a proxy, set it for the bootstrap too.

- id: B5
  stage: boot
  title: A user data script does not end, and the kubelet waits for it
  fix: >-
    Find the command in /var/log/cloud-init-output.log, and give it a timeout or run it in the background. It must not
    wait for the kubelet.

- id: B6
  stage: boot
  fatal: true
  title: Bottlerocket's user data is not TOML
  fix: >-
    Write the user data as TOML under [settings], with no shell script or MIME, and check that the image family is
    Bottlerocket.

- id: B7
  stage: boot
  fatal: true
  title: Bottlerocket refuses a setting
  fix: >-
    Correct the key or the type of the setting that the message names, for this Bottlerocket version.

- id: B8
  stage: boot
  fatal: true
  title: An essential bootstrap container fails
  fix: >-
    Check that its image can be pulled and that it exits with 0, or set essential = false.

- id: B9
  stage: boot
  fatal: true
  title: A FIPS image runs in a region without FIPS endpoints
  fix: >-
    Use a standard image, or turn use_fips_endpoint off. In a private VPC, check that each FIPS endpoint can be reached.

- id: K1
  stage: kubelet
  fatal: true
  title: The kubelet is given a label that it may not set
  fix: >-
    Take the label out of --node-labels, and set it through the API. The kubelet may not set most keys under
    kubernetes.io and k8s.io.

- id: K2
  stage: kubelet
  fatal: true
  title: The kubelet is given a flag that it does not have
  fix: >-
    Remove the flag, or move its value into the kubelet's configuration file.

- id: K3
  stage: kubelet
  fatal: true
  title: The reservations are larger than the machine
  fix: >-
    Lower kubeReserved, systemReserved or the eviction thresholds, or leave the smallest instance types out.

- id: K4
  stage: kubelet
  fatal: true
  title: Swap is on
  fix: >-
    Turn swap off in the image, or set failSwapOn to false.

- id: K5
  stage: network
  title: The path to the API server is blocked
  fix: >-
    Let port 443 through from the node: the cluster's security group, network ACLs, routes and NAT. Turn the private
    endpoint on, or add the NAT's address to the public access CIDRs.

- id: K6
  stage: network
  title: The API server's address is wrong or does not resolve
  fix: >-
    Compare the endpoint with `aws eks describe-cluster`. Check the VPC's DNS support, DNS hostnames and DHCP name
    servers.

- id: K7
  stage: network
  fatal: true
  title: The node has the wrong certificate authority for the cluster
  fix: >-
    Give the node the certificateAuthority of `aws eks describe-cluster`. It changes when a cluster is made anew; a
    proxy that inspects TLS has the same effect.

- id: A1
  stage: identity
  fatal: true
  title: The node's role is not mapped in the cluster
  fix: >-
    Create an access entry for the node role, of type EC2_LINUX or EC2_WINDOWS, or add the role to the aws-auth
    ConfigMap.

- id: A2
  stage: identity
  fatal: true
  title: aws-auth names the role with a path, or names its instance profile
  fix: >-
    Write rolearn as arn:aws:iam::ACCOUNT:role/NAME, with no path.

- id: A3
  stage: identity
  fatal: true
  title: The node's role was made anew after its access entry
  fix: >-
    Delete the access entry and create it again: it is tied to the id of the old role.

- id: A4
  stage: identity
  fatal: true
  title: The node signs its token for another cluster name
  fix: >-
    Correct the cluster name in the user data or in the controller's settings. It is case-sensitive.

- id: A5
  stage: identity
  fatal: true
  title: The region's STS endpoint is turned off
  fix: >-
    Activate the region under IAM, Account settings, Security Token Service.

- id: A6
  stage: identity
  fatal: true
  title: The node's name is not the one that its identity allows
  fix: >-
    Name the node by EC2's private DNS name: remove --hostname-override, and do not let a custom DHCP domain name
    decide it.

- id: A7
  stage: identity
  fatal: true
  title: The instance has no private DNS name
  fix: >-
    Set domain-name and domain-name-servers (AmazonProvidedDNS) in the VPC's DHCP options, and turn DNS hostnames on.

- id: A8
  stage: identity
  title: The node's role is mapped to a user that is not a node
  fix: >-
    Map the role to the username system:node:{{EC2PrivateDNSName}} with the groups system:bootstrappers and
    system:nodes, and only once; or use an access entry of an EC2 type.

- id: A9
  stage: identity
  title: kops-controller refuses the node's bootstrap request
  fix: >-
    Read the STS error in kops-controller's log. Check the node's role against the instance group, the STS endpoint
    and the clock.

- id: R1
  stage: readiness
  title: The network plugin is absent or cannot start
  fix: >-
    Install the CNI add-on and look at its pod on this node. The VPC CNI needs AmazonEKS_CNI_Policy, on its own role
    or the node's.

- id: R2
  stage: readiness
  title: The registry refuses to hand out an image
  fix: >-
    Attach AmazonEC2ContainerRegistryPullOnly to the node role, and check the repository's policy and the image's
    region.

- id: R3
  stage: readiness
  fatal: true
  title: The pause image is missing, as when a mount hides the image's copy
  fix: >-
    Copy /var/lib/containerd to the new volume before mounting over it, or name a sandbox image that can be pulled.

- id: R4
  stage: readiness
  title: An admission webhook blocks the pods that the node needs
  fix: >-
    Exempt kube-system from the webhook, or set its failurePolicy to Ignore.

- id: R5
  stage: readiness
  title: A startup taint is never removed
  fix: >-
    Repair the DaemonSet that should remove it, or take it out of the NodePool's startupTaints. The taint
    node.cloudprovider.kubernetes.io/uninitialized is the cloud controller manager's to remove.

- id: R6
  stage: readiness
  title: A resource such as a GPU or pod-eni is never advertised
  fix: >-
    Install its device plugin and let it tolerate the node's taints. For pod-eni, set ENABLE_POD_ENI=true on the VPC
    CNI.

- id: R7
  stage: readiness
  title: There are no addresses for pods
  fix: >-
    Free or add addresses in the subnet, and keep maxPods within what the type's interfaces hold. Prefix delegation
    needs free /28 blocks.

- id: W1
  stage: boot
  fatal: true
  title: The user data of a Windows node is not PowerShell
  fix: >-
    Use a Windows image family, or put the script in exactly one pair of <powershell> tags.

- id: W2
  stage: boot
  title: The Windows user data fails before the kubelet is set up
  fix: >-
    Correct the script at the line that the error names, minding quotes. EC2Launch's agent.log gives the path of
    err.tmp.

- id: W3
  stage: boot
  fatal: true
  title: The custom Windows image was not sysprepped, so user data never runs
  fix: >-
    Build the image again, and end with `EC2Launch.exe sysprep` (on 2019: InitializeInstance.ps1 -Schedule, then
    SysprepInstance.ps1).

- id: W4
  stage: kubelet
  title: Windows cannot reach the instance metadata service
  fix: >-
    Restore the route to 169.254.169.254 on the active adapter, and check the firewall and proxy. A custom image may
    hold the routes of the subnet where it was built.

- id: W5
  stage: boot
  title: Windows takes longer to boot than the wait allows
  fix: >-
    Turn EC2 Fast Launch on for the image, shorten the user data, or wait longer for registration.

- id: W6
  stage: readiness
  title: The Windows node's role is mapped as a Linux node's, so kube-proxy is refused and DNS fails
  fix: >-
    Use an access entry of type EC2_WINDOWS, or add the group eks:kube-proxy-windows in aws-auth.

- id: W7
  stage: readiness
  title: Windows address management is off, so pods get no address
  fix: >-
    Set enable-windows-ipam to "true" in the amazon-vpc-cni ConfigMap, and attach AmazonEKSVPCResourceController to
    the cluster's role. Pods need the node selector kubernetes.io/os: windows.

- id: W8
  stage: readiness
  title: The Windows node assumes the wrong service CIDR, so DNS fails
  fix: >-
    Pass the cluster's range to Start-EKSBootstrap.ps1 as -ServiceCIDR, and its DNS address as -DNSClusterIP.

- id: W9
  stage: boot
  fatal: true
  title: Windows nodes do not work in an IPv6 cluster
  fix: >-
    Run Windows nodes in an IPv4 cluster.
