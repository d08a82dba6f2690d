AWSTemplateFormatVersion: "2010-09-09"
Description: A queue of training jobs, and spot instances that come and go with it.

# `dlrt aws up` works these out, and checks them.
Parameters:
  ImageId:
    Type: AWS::EC2::Image::Id
    Description: An image that image.pkr.hcl has built, or with a Source, a Deep Learning AMI.
  VpcId:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: With a route to the internet. More zones give more spot capacity.
  InstanceType:
    Type: String
    Default: g6.xlarge
    Description: Any further types need the same GPUs, or a run will not resume to the same bits.
  InstanceType2: { Type: String, Default: "" }
  InstanceType3: { Type: String, Default: "" }
  InstanceType4: { Type: String, Default: "" }
  InstanceType5: { Type: String, Default: "" }
  InstanceType6: { Type: String, Default: "" }
  Threads:
    Type: Number
    Default: 0
    Description: OMP_NUM_THREADS, so that types of several sizes give the same bits. 0 sets none.
  MaxWorkers:
    Type: Number
    Default: 2
    MinValue: 1
    MaxValue: 32
  Tries:
    Type: Number
    Default: 3
    MinValue: 1
    MaxValue: 1000
    Description: After this many failures in a row, a job goes to the dead-letter queue.
  OnDemandAfter:
    Type: Number
    Default: 0
    MinValue: 0
    Description: Minutes without spot capacity until on-demand instances are used. 0 is never.
  Email:
    Type: String
    Default: ""
    Description: Where to send alarms.
  ExistingBucket:
    Type: String
    Default: ""
    Description: By default, the stack makes a bucket.
  Source:
    Type: String
    Default: ""
    Description: The name in the bucket's sources/ of the dlrt to install, if the image has none.
  RootDevice:
    Type: String
    Default: ""
    Description: The image's root device. Without it, the next two do not apply.
  DiskGB: { Type: Number, Default: 200 }
  VolumeRate:
    Type: Number
    Default: 300
    MinValue: 100
    MaxValue: 300
    Description: MiB/s at which the root volume is loaded from the image, rather than on demand.

Conditions:
  MakesBucket: !Equals [!Ref ExistingBucket, ""]
  HasEmail: !Not [!Equals [!Ref Email, ""]]
  HasRootDevice: !Not [!Equals [!Ref RootDevice, ""]]
  HasType2: !Not [!Equals [!Ref InstanceType2, ""]]
  HasType3: !Not [!Equals [!Ref InstanceType3, ""]]
  HasType4: !Not [!Equals [!Ref InstanceType4, ""]]
  HasType5: !Not [!Equals [!Ref InstanceType5, ""]]
  HasType6: !Not [!Equals [!Ref InstanceType6, ""]]

Resources:
  Queue:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}.fifo
      FifoQueue: true
      VisibilityTimeout: 300
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: !Ref Tries

  DeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub ${AWS::StackName}-failed.fifo
      FifoQueue: true
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true

  Bucket:
    Type: AWS::S3::Bucket
    Condition: MakesBucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      LifecycleConfiguration:
        Rules:
          - Status: Enabled
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 }

  # NCCL listens on ports that the kernel picks. EFA's traffic has no IP address, so it needs a
  # rule by group in each direction. Nothing else can connect.
  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: All traffic between the nodes of a job
      VpcId: !Ref VpcId

  FromPeers:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt SecurityGroup.GroupId
      IpProtocol: "-1"
      SourceSecurityGroupId: !GetAtt SecurityGroup.GroupId

  ToPeers:
    Type: AWS::EC2::SecurityGroupEgress
    Properties:
      GroupId: !GetAtt SecurityGroup.GroupId
      IpProtocol: "-1"
      DestinationSecurityGroupId: !GetAtt SecurityGroup.GroupId

  # Creating ToPeers revokes any rule that allows all, so this one must come after it.
  ToAnywhere:
    Type: AWS::EC2::SecurityGroupEgress
    DependsOn: ToPeers
    Properties:
      GroupId: !GetAtt SecurityGroup.GroupId
      IpProtocol: "-1"
      CidrIp: 0.0.0.0/0

  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: ec2.amazonaws.com }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - sqs:ChangeMessageVisibility
                  - sqs:DeleteMessage
                  - sqs:GetQueueAttributes
                  - sqs:ReceiveMessage
                  - sqs:SendMessage
                Resource: !GetAtt Queue.Arn
              - Effect: Allow
                Action: [s3:ListBucket, s3:ListBucketMultipartUploads]
                Resource: !Sub
                  - arn:${AWS::Partition}:s3:::${Name}
                  - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub
                  - arn:${AWS::Partition}:s3:::${Name}/*
                  - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action: [s3:AbortMultipartUpload, s3:PutObject]
                Resource:
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Name}/runs/*
                    - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Name}/jobs/*
                    - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Name}/workers/*
                    - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Name}/wheels/*
                    - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action: s3:DeleteObject
                Resource:
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Name}/runs/*
                    - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Name}/jobs/*/files/*
                    - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action: [autoscaling:SetInstanceHealth, autoscaling:SetInstanceProtection]
                Resource:
                  - !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${AWS::StackName}
                  - !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${AWS::StackName}-on-demand
              # These take no resource. The last five are all that Session Manager needs.
              - Effect: Allow
                Action:
                  - autoscaling:DescribeAutoScalingInstances
                  - ec2:DescribeInstances
                  - ec2:DescribeSpotPriceHistory
                  - ssm:UpdateInstanceInformation
                  - ssmmessages:CreateControlChannel
                  - ssmmessages:CreateDataChannel
                  - ssmmessages:OpenControlChannel
                  - ssmmessages:OpenDataChannel
                Resource: "*"

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref Role]

  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref ImageId
        InstanceType: !Ref InstanceType
        IamInstanceProfile: { Arn: !GetAtt InstanceProfile.Arn }
        SecurityGroupIds: [!GetAtt SecurityGroup.GroupId]
        MetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 2 }
        BlockDeviceMappings: !If
          - HasRootDevice
          - - DeviceName: !Ref RootDevice
              Ebs:
                VolumeType: gp3
                VolumeSize: !Ref DiskGB
                Throughput: 300
                VolumeInitializationRate: !Ref VolumeRate
                Encrypted: true
                DeleteOnTermination: true
          - !Ref AWS::NoValue
        UserData:
          Fn::Base64: !Sub
            - |
              #!/bin/bash
              set -eu
              export PATH=$PATH:/usr/local/bin:/snap/bin:/opt/pytorch/bin
              export AWS_DEFAULT_REGION=${AWS::Region}
              bucket=s3://${Name} log=/var/log/cloud-init-output.log
              instance=$(cat /var/lib/cloud/data/instance-id)

              # An installation that prints nothing more is stuck, and the controller then ends it.
              report() {
                echo "{\"state\": \"$1\", \"worked_at\": $(date -r "$log" +%s)}" |
                  aws s3 cp --quiet - "$bucket/workers/$instance/status" || true
                tail -c 1M "$log" |
                  aws s3 cp --quiet - "$bucket/workers/$instance/boot.log" || true
              }
              # Powering off works even where no call to AWS does.
              give_up() {
                report broken
                aws autoscaling set-instance-health --instance-id "$instance" \
                  --health-status Unhealthy --no-should-respect-grace-period || true
                poweroff
              }
              trap give_up EXIT

              group=$(aws autoscaling describe-auto-scaling-instances --instance-ids "$instance" \
                --query 'AutoScalingInstances[0].AutoScalingGroupName' --output text)
              if [ ! -e /etc/systemd/system/dlrt-worker.service ]; then
                mkdir -p /opt/dlrt
                aws s3 cp "$bucket/sources/${Source}.tar.gz" - | tar -xz -C /opt/dlrt
                timeout 3000 bash /opt/dlrt/deploy/provision.sh "$bucket/wheels/${Source}-${ImageId}" &
                for ((second = 0; $(jobs -rp | wc -l); second++)); do
                  ((second % 60)) || report installing
                  sleep 1
                done
                wait $!
              fi
              report installing
              cat >/etc/dlrt-worker.env <<END
              AWS_DEFAULT_REGION=$AWS_DEFAULT_REGION
              QUEUE=${Queue}
              RECORDS=$bucket/jobs
              REPORTS=$bucket/workers
              GROUP=$group
              INSTANCE=$instance
              END
              threads=${Threads}
              ((threads == 0)) || echo "OMP_NUM_THREADS=$threads" >>/etc/dlrt-worker.env
              systemctl enable --now --no-block dlrt-worker
              trap - EXIT
            - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]

  # The controller sets both groups' sizes. The hook gives a job two minutes to save.
  Workers:
    Type: AWS::AutoScaling::AutoScalingGroup
    DependsOn: ToAnywhere
    Properties:
      AutoScalingGroupName: !Ref AWS::StackName
      MinSize: "0"
      MaxSize: !Ref MaxWorkers
      VPCZoneIdentifier: !Ref Subnets
      CapacityRebalance: true
      MixedInstancesPolicy:
        InstancesDistribution:
          OnDemandPercentageAboveBaseCapacity: 0
          SpotAllocationStrategy: price-capacity-optimized
        LaunchTemplate:
          LaunchTemplateSpecification:
            LaunchTemplateId: !Ref LaunchTemplate
            Version: !GetAtt LaunchTemplate.LatestVersionNumber
          Overrides:
            - InstanceType: !Ref InstanceType
            - !If [HasType2, { InstanceType: !Ref InstanceType2 }, !Ref AWS::NoValue]
            - !If [HasType3, { InstanceType: !Ref InstanceType3 }, !Ref AWS::NoValue]
            - !If [HasType4, { InstanceType: !Ref InstanceType4 }, !Ref AWS::NoValue]
            - !If [HasType5, { InstanceType: !Ref InstanceType5 }, !Ref AWS::NoValue]
            - !If [HasType6, { InstanceType: !Ref InstanceType6 }, !Ref AWS::NoValue]
      LifecycleHookSpecificationList:
        - LifecycleHookName: time-to-save
          LifecycleTransition: autoscaling:EC2_INSTANCE_TERMINATING
          HeartbeatTimeout: 120
          DefaultResult: CONTINUE
      Tags:
        - { Key: Name, Value: !Ref AWS::StackName, PropagateAtLaunch: true }

  OnDemandWorkers:
    Type: AWS::AutoScaling::AutoScalingGroup
    DependsOn: ToAnywhere
    Properties:
      AutoScalingGroupName: !Sub ${AWS::StackName}-on-demand
      MinSize: "0"
      MaxSize: !Ref MaxWorkers
      VPCZoneIdentifier: !Ref Subnets
      MixedInstancesPolicy:
        InstancesDistribution:
          OnDemandPercentageAboveBaseCapacity: 100
          OnDemandAllocationStrategy: lowest-price
        LaunchTemplate:
          LaunchTemplateSpecification:
            LaunchTemplateId: !Ref LaunchTemplate
            Version: !GetAtt LaunchTemplate.LatestVersionNumber
          Overrides:
            - InstanceType: !Ref InstanceType
            - !If [HasType2, { InstanceType: !Ref InstanceType2 }, !Ref AWS::NoValue]
            - !If [HasType3, { InstanceType: !Ref InstanceType3 }, !Ref AWS::NoValue]
            - !If [HasType4, { InstanceType: !Ref InstanceType4 }, !Ref AWS::NoValue]
            - !If [HasType5, { InstanceType: !Ref InstanceType5 }, !Ref AWS::NoValue]
            - !If [HasType6, { InstanceType: !Ref InstanceType6 }, !Ref AWS::NoValue]
      LifecycleHookSpecificationList:
        - LifecycleHookName: time-to-save
          LifecycleTransition: autoscaling:EC2_INSTANCE_TERMINATING
          HeartbeatTimeout: 120
          DefaultResult: CONTINUE
      Tags:
        - { Key: Name, Value: !Ref AWS::StackName, PropagateAtLaunch: true }

  Alarms:
    Type: AWS::SNS::Topic

  EmailSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasEmail
    Properties:
      TopicArn: !Ref Alarms
      Protocol: email
      Endpoint: !Ref Email

  JobWaits:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A job has waited 45 minutes for a worker, or workers keep failing. Run dlrt aws jobs.
      AlarmActions: [!Ref Alarms]
      Namespace: dlrt
      MetricName: Stuck
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching

  JobFails:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A job has failed for the last time, or has used its hours. Run dlrt aws jobs.
      AlarmActions: [!Ref Alarms]
      Namespace: dlrt
      MetricName: Failed
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching

  ControllerFails:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The controller fails, so workers are neither started nor ended. See its log.
      AlarmActions: [!Ref Alarms]
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{ Name: FunctionName, Value: !Ref Controller }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching

  ControllerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
      Policies:
        - PolicyName: controller
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - sqs:DeleteMessage
                  - sqs:GetQueueAttributes
                  - sqs:ReceiveMessage
                  - sqs:SendMessage
                Resource: !GetAtt Queue.Arn
              - Effect: Allow
                Action: sqs:GetQueueAttributes
                Resource: !GetAtt DeadLetters.Arn
              # Without this, S3 answers 403 for a key that does not exist.
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !Sub
                  - arn:${AWS::Partition}:s3:::${Name}
                  - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub
                  - arn:${AWS::Partition}:s3:::${Name}/workers/*
                  - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject]
                Resource: !Sub
                  - arn:${AWS::Partition}:s3:::${Name}/controller.json
                  - Name: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
              - Effect: Allow
                Action:
                  - autoscaling:ResumeProcesses
                  - autoscaling:SetDesiredCapacity
                  - autoscaling:TerminateInstanceInAutoScalingGroup
                Resource:
                  - !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${AWS::StackName}
                  - !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${AWS::StackName}-on-demand
              - Effect: Allow
                Action: [autoscaling:DescribeAutoScalingGroups, ec2:DescribeInstances]
                Resource: "*"
              - Effect: Allow
                Action: cloudwatch:PutMetricData
                Resource: "*"
                Condition: { StringEquals: { "cloudwatch:namespace": dlrt } }
              - Effect: Allow
                Action: [logs:CreateLogStream, logs:PutLogEvents]
                Resource: !GetAtt ControllerLog.Arn

  ControllerLog:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 14

  EveryMinute:
    Type: AWS::Events::Rule
    Properties:
      ScheduleExpression: rate(1 minute)
      Targets: [{ Id: controller, Arn: !GetAtt Controller.Arn }]

  MayCallController:
    Type: AWS::Lambda::Permission
    Properties:
      Action: lambda:InvokeFunction
      FunctionName: !Ref Controller
      Principal: events.amazonaws.com
      SourceArn: !GetAtt EveryMinute.Arn

  # Its code is here so that this file can be deployed by itself. scripts/check-deploy lints it.
  Controller:
    Type: AWS::Lambda::Function
    DependsOn: [Workers, OnDemandWorkers]
    Properties:
      Runtime: python3.13
      Handler: index.handler
      Role: !GetAtt ControllerRole.Arn
      Timeout: 55
      MemorySize: 256
      LoggingConfig: { LogGroup: !Ref ControllerLog }
      Environment:
        Variables:
          STACK: !Ref AWS::StackName
          QUEUE: !Ref Queue
          DEAD_LETTERS: !Ref DeadLetters
          BUCKET: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
          ON_DEMAND_AFTER: !Ref OnDemandAfter
      Code:
        ZipFile: |
          """Runs each minute. It sizes the groups, and ends any worker that does no work."""

          import contextlib
          import json
          import os
          import time
          import uuid
          from dataclasses import asdict, dataclass, field
          from typing import Any

          import boto3
          from botocore.exceptions import ClientError

          MOST_FAILURES = 5  # Workers in a row, after which no more are started.
          SECONDS_WITHOUT_WORK = 660
          SECONDS_TO_PROVE = 1800  # A worker that has a job at this age clears the failures.
          SECONDS_UNTIL_ALARM = 2700
          SECONDS_BETWEEN_RENEWALS = 86400  # SQS drops a message after 14 days.


          @dataclass
          class Worker:
              id: str
              is_live: bool = True
              is_spot: bool = True
              state: str = "booting"  # Or as it reports: installing, idle, busy or broken.
              worked_at: float = 0
              was_reclaimed: bool = False


          @dataclass
          class View:
              now: float
              waiting: int
              running: int
              failed: int
              workers: list[Worker]  # The live ones, and any that have gone since the last minute.
              max_workers: int
              on_demand_after: float  # Seconds, or 0 for never.


          @dataclass
          class Memory:
              first_seen: dict[str, float] = field(default_factory=dict)
              proved: list[str] = field(default_factory=list)
              surplus: list[str] = field(default_factory=list)  # They may be ended as they boot.
              failures: list[str] = field(default_factory=list)
              is_halted: bool = False
              failed: int = 0
              since: dict[str, float] = field(default_factory=dict)

              def lasted(self, name: str, holds: bool, now: float) -> float:
                  """For how long a condition has held."""
                  if holds:
                      return now - self.since.setdefault(name, now)
                  self.since.pop(name, None)
                  return 0


          @dataclass
          class Plan:
              spot: int
              on_demand: int
              terminate: list[str]
              renews: bool
              is_stuck: bool
              newly_failed: int


          def review_workers(view: View, memory: Memory) -> list[str]:
              """Counts the failures, and returns the workers to end."""
              doomed = []
              for each in view.workers:
                  born = memory.first_seen.setdefault(each.id, view.now)
                  has_started = each.state in ("idle", "busy")
                  if not each.is_live:
                      del memory.first_seen[each.id]
                      is_excused = has_started or each.was_reclaimed or each.id in memory.surplus
                      has_failed = each.state == "broken" or not is_excused
                  elif view.now - max(born, each.worked_at) > SECONDS_WITHOUT_WORK or each.state == "broken":
                      doomed.append(each.id)
                      has_failed = view.waiting > 0 or not has_started
                  else:
                      has_failed = False
                      is_proof = each.state == "busy" and view.now - born >= SECONDS_TO_PROVE
                      if is_proof and each.id not in memory.proved:
                          memory.proved.append(each.id)
                          memory.failures.clear()
                  if has_failed and each.id not in memory.failures:
                      memory.failures.append(each.id)
              memory.proved = [name for name in memory.proved if name in memory.first_seen]
              memory.surplus = [name for name in memory.surplus if name in memory.first_seen]
              if view.waiting + view.running == 0:
                  memory.failures.clear()
              memory.is_halted = len(memory.failures) >= MOST_FAILURES
              return doomed


          def decide(view: View, memory: Memory) -> Plan:
              doomed = review_workers(view, memory)
              live = [each for each in view.workers if each.is_live and each.id not in doomed]
              spot = [each for each in live if each.is_spot]
              costly = sorted((e for e in live if not e.is_spot), key=lambda e: e.state != "busy")
              busy = sum(each.state == "busy" for each in live)
              needed = min(view.waiting + view.running, view.max_workers)
              wanted = min(needed, busy) if memory.is_halted else needed
              if len(live) > wanted:
                  memory.surplus = [each.id for each in live if each.state != "busy"]

              # Spot is always asked for. An on-demand worker goes once a spot one can take its job.
              short_for = memory.lasted("short", len(live) < wanted, view.now)
              ready = sum(each.state in ("idle", "busy") for each in spot)
              on_demand = min(len(costly), max(wanted - ready, 0))
              if 0 < view.on_demand_after <= short_for:
                  on_demand = wanted - len(spot)
              doomed += [each.id for each in costly[on_demand:]]

              renews = memory.lasted("waiting", view.waiting > 0, view.now) >= SECONDS_BETWEEN_RENEWALS
              if renews:
                  memory.since["waiting"] = view.now
              unserved_for = memory.lasted("unserved", busy < needed, view.now)
              newly_failed, memory.failed = max(view.failed - memory.failed, 0), view.failed
              return Plan(
                  spot=max(wanted - on_demand, 0) if memory.is_halted else wanted,
                  on_demand=on_demand,
                  terminate=doomed,
                  renews=renews,
                  is_stuck=memory.is_halted or unserved_for >= SECONDS_UNTIL_ALARM,
                  newly_failed=newly_failed,
              )


          class Stack:
              def __init__(self) -> None:
                  names = "autoscaling", "sqs", "s3", "ec2", "cloudwatch"
                  self.scaling, self.sqs, self.s3, self.ec2, self.metrics = map(boto3.client, names)
                  self.name, self.queue, self.bucket = (os.environ[k] for k in ("STACK", "QUEUE", "BUCKET"))
                  self.groups = self.scaling.describe_auto_scaling_groups(
                      AutoScalingGroupNames=[self.name, f"{self.name}-on-demand"]
                  )["AutoScalingGroups"]

              def read(self, key: str) -> Any:
                  with contextlib.suppress(self.s3.exceptions.NoSuchKey, ValueError):
                      return json.load(self.s3.get_object(Bucket=self.bucket, Key=key)["Body"])
                  return {}

              def count(self, queue: str) -> tuple[int, int]:
                  names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
                  found = self.sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=names)["Attributes"]
                  return int(found[names[0]]), int(found[names[1]])

              def was_reclaimed(self, name: str) -> bool:
                  reply = self.ec2.describe_instances(Filters=[{"Name": "instance-id", "Values": [name]}])
                  return any(
                      each.get("StateReason", {}).get("Code") == "Server.SpotInstanceTermination"
                      for reservation in reply["Reservations"]
                      for each in reservation["Instances"]
                  )

              def view(self, memory: Memory) -> View:
                  live = {
                      each["InstanceId"]: group["AutoScalingGroupName"] == self.name
                      for group in self.groups
                      for each in group["Instances"]
                      if each["LifecycleState"].startswith(("Pending", "InService"))
                  }
                  workers = []
                  for name in sorted({*live, *memory.first_seen}):
                      status = self.read(f"workers/{name}/status")
                      workers.append(
                          Worker(
                              name,
                              is_live=name in live,
                              is_spot=live.get(name, True),
                              state=status.get("state", "booting"),
                              worked_at=status.get("worked_at", 0),
                              was_reclaimed=name not in live and self.was_reclaimed(name),
                          )
                      )
                  return View(
                      time.time(),
                      *self.count(self.queue),
                      failed=sum(self.count(os.environ["DEAD_LETTERS"])),
                      workers=workers,
                      max_workers=min(group["MaxSize"] for group in self.groups),
                      on_demand_after=60 * float(os.environ["ON_DEMAND_AFTER"]),
                  )

              def apply(self, plan: Plan) -> None:
                  for metric, value in (("Stuck", int(plan.is_stuck)), ("Failed", plan.newly_failed)):
                      if value:  # A metric is billed only for the hours in which it has a value.
                          stack = [{"Name": "Stack", "Value": self.name}]
                          point = {"MetricName": metric, "Value": value, "Dimensions": stack}
                          self.metrics.put_metric_data(Namespace="dlrt", MetricData=[point])
                  for group in self.groups:
                      is_spot = group["AutoScalingGroupName"] == self.name
                      self.resize(group, plan.spot if is_spot else plan.on_demand, plan.terminate)
                  if plan.renews:
                      self.renew()

              def resize(self, group: Any, size: int, doomed: list[str]) -> None:
                  name, desired = group["AutoScalingGroupName"], group["DesiredCapacity"]
                  # These go first, or a smaller size would end others in their place.
                  for instance in {each["InstanceId"] for each in group["Instances"]} & set(doomed):
                      try:
                          self.scaling.terminate_instance_in_auto_scaling_group(
                              InstanceId=instance, ShouldDecrementDesiredCapacity=desired > size
                          )
                          desired -= desired > size
                      except ClientError as error:  # It is gone already, or the next minute tries again.
                          if error.response["Error"]["Code"].startswith("AccessDenied"):
                              raise
                          print(f"cannot terminate {instance}: {error}")
                  if desired != size:
                      self.scaling.set_desired_capacity(AutoScalingGroupName=name, DesiredCapacity=size)
                  # Auto Scaling suspends a group whose launches have failed for a day.
                  if suspended := [
                      each["ProcessName"]
                      for each in group.get("SuspendedProcesses", [])
                      if not each.get("SuspensionReason", "").startswith("User suspended")
                  ]:
                      self.scaling.resume_processes(AutoScalingGroupName=name, ScalingProcesses=suspended)

              def renew(self) -> None:
                  """Sends each waiting job again as a new message."""
                  seen, deadline = set[str](), time.monotonic() + 30
                  while time.monotonic() < deadline:
                      batch = self.sqs.receive_message(
                          QueueUrl=self.queue,
                          MaxNumberOfMessages=10,
                          WaitTimeSeconds=1,
                          MessageSystemAttributeNames=["MessageGroupId"],
                      ).get("Messages", [])
                      for each in batch:
                          self.sqs.send_message(
                              QueueUrl=self.queue,
                              MessageBody=each["Body"],
                              MessageGroupId=each["Attributes"]["MessageGroupId"],
                              MessageDeduplicationId=uuid.uuid4().hex,
                          )
                          self.sqs.delete_message(QueueUrl=self.queue, ReceiptHandle=each["ReceiptHandle"])
                      if seen >= (jobs := {each["Attributes"]["MessageGroupId"] for each in batch}):
                          return
                      seen |= jobs


          def handler(event: object, context: object) -> None:
              stack = Stack()
              before = json.dumps(stored := stack.read("controller.json"))
              memory = Memory(**stored)
              plan = decide(stack.view(memory), memory)
              if plan.spot or plan.on_demand or plan.terminate or plan.is_stuck:
                  print(plan)
              stack.apply(plan)
              if (after := json.dumps(asdict(memory))) != before:
                  stack.s3.put_object(Bucket=stack.bucket, Key="controller.json", Body=after)

Outputs:
  Queue:
    Value: !Ref Queue
  DeadLetters:
    Value: !Ref DeadLetters
  Bucket:
    Value: !If [MakesBucket, !Ref Bucket, !Ref ExistingBucket]
  SecurityGroup:
    Value: !GetAtt SecurityGroup.GroupId
  InstanceProfile:
    Value: !Ref InstanceProfile
