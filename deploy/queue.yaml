AWSTemplateFormatVersion: "2010-09-09"
Description: A queue of training jobs, and spot instances that come and go with it.

Parameters:
  ImageId:
    Type: AWS::EC2::Image::Id
    Description: An image that image.pkr.hcl has built.
  VpcId:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: With a way to S3, SQS and Auto Scaling. More zones give more spot capacity.
  InstanceType:
    Type: String
    Default: g6.xlarge
    Description: Just one, since a run resumes to the same bits only on the same hardware.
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
      SecurityGroupEgress:
        - { IpProtocol: "-1", CidrIp: 0.0.0.0/0 }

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
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub ${Bucket.Arn}/*
              - Effect: Allow
                Action: [s3:AbortMultipartUpload, s3:DeleteObject, s3:PutObject]
                Resource: !Sub ${Bucket.Arn}/runs/*
              - Effect: Allow
                Action: s3:PutObject
                Resource: !Sub ${Bucket.Arn}/jobs/*
              - Effect: Allow
                Action: autoscaling:SetInstanceProtection
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/${AWS::StackName}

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
        InstanceMarketOptions: { MarketType: spot }
        IamInstanceProfile: { Arn: !GetAtt InstanceProfile.Arn }
        SecurityGroupIds: [!GetAtt SecurityGroup.GroupId]
        MetadataOptions: { HttpTokens: required, HttpPutResponseHopLimit: 2 }
        UserData:
          Fn::Base64: !Sub |
            #!/bin/sh
            cat >/etc/dlrt-worker.env <<END
            AWS_DEFAULT_REGION=${AWS::Region}
            QUEUE=${Queue}
            RECORDS=s3://${Bucket}/jobs
            GROUP=${AWS::StackName}
            INSTANCE=$(cat /var/lib/cloud/data/instance-id)
            END
            systemctl enable --now --no-block dlrt-worker

  Workers:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      AutoScalingGroupName: !Ref AWS::StackName
      MinSize: "0"
      MaxSize: !Ref MaxWorkers
      VPCZoneIdentifier: !Ref Subnets
      LaunchTemplate:
        LaunchTemplateId: !Ref LaunchTemplate
        Version: !GetAtt LaunchTemplate.LatestVersionNumber
      Tags:
        - { Key: Name, Value: !Ref AWS::StackName, PropagateAtLaunch: true }

  # The alarm is always on, so each minute this sets the group's size by the count of jobs. It
  # never asks for more workers than jobs, and a worker with a job is protected.
  OneWorkerAJob:
    Type: AWS::AutoScaling::ScalingPolicy
    Properties:
      AutoScalingGroupName: !Ref Workers
      PolicyType: StepScaling
      AdjustmentType: ExactCapacity
      MetricAggregationType: Maximum
      StepAdjustments:
        - { MetricIntervalLowerBound: 0, MetricIntervalUpperBound: 1, ScalingAdjustment: 0 }
        - { MetricIntervalLowerBound: 1, MetricIntervalUpperBound: 2, ScalingAdjustment: 1 }
        - { MetricIntervalLowerBound: 2, MetricIntervalUpperBound: 3, ScalingAdjustment: 2 }
        - { MetricIntervalLowerBound: 3, MetricIntervalUpperBound: 4, ScalingAdjustment: 3 }
        - { MetricIntervalLowerBound: 4, MetricIntervalUpperBound: 6, ScalingAdjustment: 4 }
        - { MetricIntervalLowerBound: 6, MetricIntervalUpperBound: 8, ScalingAdjustment: 6 }
        - { MetricIntervalLowerBound: 8, MetricIntervalUpperBound: 12, ScalingAdjustment: 8 }
        - { MetricIntervalLowerBound: 12, MetricIntervalUpperBound: 16, ScalingAdjustment: 12 }
        - { MetricIntervalLowerBound: 16, MetricIntervalUpperBound: 24, ScalingAdjustment: 16 }
        - { MetricIntervalLowerBound: 24, MetricIntervalUpperBound: 32, ScalingAdjustment: 24 }
        - { MetricIntervalLowerBound: 32, ScalingAdjustment: 32 }

  Jobs:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Jobs that wait or run. Being in alarm is normal.
      AlarmActions: [!Ref OneWorkerAJob]
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 0
      EvaluationPeriods: 1
      TreatMissingData: notBreaching
      Metrics:
        - Id: jobs
          Expression: waiting + running
        - Id: waiting
          ReturnData: false
          MetricStat:
            Period: 60
            Stat: Maximum
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions: [{ Name: QueueName, Value: !GetAtt Queue.QueueName }]
        - Id: running
          ReturnData: false
          MetricStat:
            Period: 60
            Stat: Maximum
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesNotVisible
              Dimensions: [{ Name: QueueName, Value: !GetAtt Queue.QueueName }]

Outputs:
  Queue:
    Value: !Ref Queue
  DeadLetters:
    Value: !Ref DeadLetters
  Bucket:
    Value: !Ref Bucket
  SecurityGroup:
    Value: !GetAtt SecurityGroup.GroupId
  InstanceProfile:
    Value: !Ref InstanceProfile
