# Runs a script with stand-ins for what only Windows has. The machine's files are under $env:JOINER_ROOT.
$ErrorActionPreference = 'Stop'
$machine = $PSCommandPath

function Invoke-CimMethod($ClassName, $MethodName, $OperationTimeoutSec, $Arguments) {
  if ("$ClassName.$MethodName $($Arguments.CommandLine)" -notmatch '^Win32_Process.Create powershell .* -File "(.+)" (\S+) (\d+)$') { throw 'no such process' }
  $run = 'pwsh -NoProfile -NonInteractive -File "$@" < /dev/null > "$JOINER_ROOT/shipper.log" 2>&1; touch "$JOINER_ROOT/ended"'
  & sh -c "($run) > /dev/null 2>&1 &" sh $machine $Matches[1] $Matches[2] $Matches[3]
}

function Get-WinEvent($LogName, $FilterXPath, [switch]$Oldest, $MaxEvents) {
  if ($LogName -ne 'EKS' -or !$Oldest -or $FilterXPath -notmatch '^\*\[System\[EventRecordID>(\d+)]]$') { throw 'no such query' }
  $lines = @(Get-Content "$env:JOINER_ROOT/journal/kubelet")
  $first = [int]$Matches[1]
  if ($first -ge $lines.Count) { throw 'No events were found that match the specified selection criteria.' }
  foreach ($at in $first..([Math]::Min($lines.Count, $first + $MaxEvents) - 1)) {
    [pscustomobject]@{RecordId = $at + 1; ProviderName = 'kubelet'; TimeCreated = Get-Date; Properties = @([pscustomobject]@{Value = $lines[$at]})}
  }
}

function Get-Process($Name, $ErrorAction) { (Get-Content "$env:JOINER_ROOT/proc/1/comm") -eq $Name }

function Start-Sleep($Seconds) { [Threading.Thread]::Sleep(200) }

function New-Object($TypeName, $ArgumentList) {
  if ("$TypeName $ArgumentList" -ne 'IO.Ports.SerialPort COM1 115200') { return Microsoft.PowerShell.Utility\New-Object $TypeName }
  $port = [IO.StreamWriter]::new("$env:JOINER_ROOT/dev/console", $true)
  $port | Add-Member ScriptMethod Open {} -PassThru
}

$script, $rest = $args
& $script @rest
