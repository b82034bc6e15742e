# Sends this boot's logs to CloudWatch Logs. It must run on Windows PowerShell 5.1, and hold no closing XML tag.
# Comment lines and indentation are left out of user data.
param($Group, [int]$Seconds)
$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
[Net.ServicePointManager]::SecurityProtocol = 'Tls12'
$imds = $env:AWS_EC2_METADATA_SERVICE_ENDPOINT
if (!$imds -and $env:AWS_EC2_METADATA_DISABLED -ne 'true') { $imds = 'http://169.254.169.254' }
$clock = [Diagnostics.Stopwatch]::StartNew()
$utf8 = [Text.Encoding]::UTF8
$queue = New-Object Collections.ArrayList
$seen = @{}
$record = $nextReport = 0
$errors = @()
$data = $env:ProgramData
$files = "$data\Amazon\EC2Launch\log\agent.log", "$data\Amazon\EC2-Windows\Launch\Log\UserdataExecution.log",
  "$env:SystemRoot\System32\config\systemprofile\AppData\Local\Temp\EC2Launch*\*.tmp",
  "$data\containerd\root\*.log", "$data\Amazon\EKS\logs\*.log"

function Meta($path) { Invoke-RestMethod "$base/meta-data/$path" -TimeoutSec 3 -Headers @{'X-aws-ec2-metadata-token' = $token} }
function Hex($bytes) { [BitConverter]::ToString($bytes).Replace('-', '').ToLower() }
function Digest($text) { Hex ([Security.Cryptography.SHA256]::Create().ComputeHash($utf8.GetBytes($text))) }

function Call($action, $fields) {
  $body = ConvertTo-Json ($fields + @{logGroupName = $Group}) -Compress -Depth 3
  $time = [DateTime]::UtcNow.ToString('yyyyMMddTHHmmssZ', [cultureinfo]::InvariantCulture)
  $scope = $time.Substring(0, 8), $region, 'logs', 'aws4_request'
  $names = 'host;x-amz-date;x-amz-security-token;x-amz-target'
  $target = "Logs_20140328.$action"
  $request = "POST`n/`n`nhost:$($url.Authority)`nx-amz-date:$time`nx-amz-security-token:$($keys.Token)`nx-amz-target:$target`n`n$names`n$(Digest $body)"
  $key = $utf8.GetBytes('AWS4' + $keys.SecretAccessKey)
  foreach ($text in $scope + "AWS4-HMAC-SHA256`n$time`n$($scope -join '/')`n$(Digest $request)") {
    $key = [Security.Cryptography.HMACSHA256]::new($key).ComputeHash($utf8.GetBytes($text))
  }
  # Invoke-RestMethod checks the Authorization header differently from version to version.
  $web = [Net.WebRequest]::Create($url)
  $web.Method = 'POST'
  $web.Timeout = $web.ReadWriteTimeout = 10000
  $web.ContentType = 'application/x-amz-json-1.1'
  $web.Headers['X-Amz-Date'] = $time
  $web.Headers['X-Amz-Security-Token'] = $keys.Token
  $web.Headers['X-Amz-Target'] = $target
  $web.Headers['Authorization'] = "AWS4-HMAC-SHA256 Credential=$($keys.AccessKeyId)/$($scope -join '/'), SignedHeaders=$names, Signature=$(Hex $key)"
  $bytes = $utf8.GetBytes($body)
  $out = $web.GetRequestStream()
  $out.Write($bytes, 0, $bytes.Length)
  $out.Close()
  try { $web.GetResponse().Close() } catch [Net.WebException] {
    if (!$_.Exception.Response) { throw }
    $answer = [IO.StreamReader]::new($_.Exception.Response.GetResponseStream()).ReadToEnd()
    if ($answer -notmatch 'AlreadyExists') { throw "$action $answer" }
  }
}

# Cuts a line short, and leaves only printable ASCII with no values of secrets.
# boot_logs.rs fills in the patterns.
function Add-Line($source, $line) {
  $line = $line.Substring(0, [Math]::Min(1500, $line.Length)) -replace '\s', ' ' -replace '[^ -~]', '?'
  $line = $line -replace 'SECRET_PATTERNS'
  if ($source -eq 'kubelet' -and $line -match ' [EF]\d{4} |error|failed') { $script:errors = @($errors + $line | Select-Object -Last 10) }
  if ($line.Trim() -and $seen[$source]++ -lt 20000) { [void]$queue.Add("[$source] $line") }
}

function Collect {
  foreach ($file in Get-Item $files -ErrorAction Ignore) {
    try {
      # The writer may go on writing, and may rename or delete the file.
      $reader = [IO.StreamReader][IO.File]::Open($file.FullName, 'Open', 'Read', 'ReadWrite,Delete')
      $lines = $reader.ReadToEnd().Split("`n")
      $reader.Close()
      for ($at = [int]$seen["$file"]; $at -lt $lines.Count - 1; $at++) { Add-Line ($file.Name -replace '[^\w.-]', '_') $lines[$at].TrimEnd() }
      $seen["$file"] = $at
    } catch {}
  }
  try {
    foreach ($entry in Get-WinEvent -LogName EKS -FilterXPath "*[System[EventRecordID>$record]]" -Oldest -MaxEvents 2000) {
      $script:record = $entry.RecordId
      Add-Line ($entry.ProviderName -replace '[^\w.-]', '_') "$($entry.TimeCreated.ToUniversalTime().ToString('o')) $($entry.Properties.Value)"
    }
  } catch {}
}

function Ship {
  if (!$stream) {
    $base = $imds.TrimEnd('/') + '/latest'
    $token = Invoke-RestMethod "$base/api/token" -Method Put -TimeoutSec 3 -Headers @{'X-aws-ec2-metadata-token-ttl-seconds' = '600'}
    $script:region = Meta placement/region
    $script:keys = Meta "iam/security-credentials/$(Meta iam/security-credentials/)"
    $script:url = [uri]$(if ($env:AWS_ENDPOINT_URL) { $env:AWS_ENDPOINT_URL } else { "https://logs.$region.$(Meta services/domain)" })
    $new = @{logStreamName = "$(Meta instance-id)"}
    try { Call CreateLogStream $new } catch {
      if ("$_" -notmatch 'NotFound') { throw }
      Call CreateLogGroup @{}
      try { Call PutRetentionPolicy @{retentionInDays = 14} } catch {}
      Call CreateLogStream $new
    }
    $script:stream = $new
  }
  while ($count = [Math]::Min(500, $queue.Count)) {
    $now = [DateTimeOffset]::UtcNow.ToUnixTimeMilliseconds()
    Call PutLogEvents ($stream + @{logEvents = @($queue.GetRange(0, $count) | ForEach-Object { @{timestamp = $now; message = "$_"} })})
    $queue.RemoveRange(0, $count)
  }
}

do {
  $last = $clock.Elapsed.TotalSeconds -ge $Seconds -or (Get-Process joiner-agent -ErrorAction Ignore)
  Collect
  try { Ship } catch {
    $stream = $null
    $why = "$_" -replace '\s', ' ' -replace '(.{200}).*', '$1'
    if ($errors -and ($last -or $clock.Elapsed.TotalSeconds -ge $nextReport)) {
      try {
        $port = New-Object IO.Ports.SerialPort COM1, 115200
        $port.Open()
        try { $port.Write("joiner: cannot send boot logs: $why`r`n$($errors -join "`r`n")`r`n") } finally { $port.Close() }
        $errors = @()
        $nextReport = $clock.Elapsed.TotalSeconds + 60
      } catch {}
    }
  }
  if (!$last) { Start-Sleep 5 }
} until ($last)
