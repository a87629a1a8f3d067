# Comes between NAMD and the user's configuration. It has NAMD write restart files where outlast finds them,
# writes down what outlast has to know, and on a resume skips the stages that are done.
# The lines above set `folder`, `wanted_interval` and, on a resume, `resume`, in the namespace ::outlast.

namespace eval ::outlast {
    variable started 0 stage 0 step 0 steps_before 0 has_run 0 cv_from_tcl 0
    variable given
    variable catching_up [info exists resume]
    # Keywords that outlast sets itself.
    variable withheld {restartname restartfreq restartsave binaryrestart}
    if {$catching_up} {
        lappend withheld temperature velocities binvelocities bincoordinates extendedsystem firsttimestep \
            numsteps seed commotion colvarsinput
    }
    variable has_state {tclforces tclbc tmd alch accelmdg qmforces freeenergy}
}

proc ::outlast::note {args} {
    variable folder
    set file [open [file join $folder notes] a]
    fconfigure $file -encoding utf-8
    puts $file [join $args \t]
    close $file
}

proc ::outlast::given {name {default {}}} {
    variable given
    expr {[info exists given($name)] ? $given($name) : $default}
}

proc ::outlast::is_on {value} {
    expr {[string tolower $value] in {on yes true 1}}
}

# NAMD takes every unknown command for a keyword, and installs another handler as it starts up.
proc ::outlast::hook {} {
    if {[llength [info procs ::unknown]]} return
    foreach name {unknown param isset} {
        if {[llength [info commands ::$name]]} {
            catch {rename ::outlast::namd_$name {}}
            rename ::$name ::outlast::namd_$name
        }
    }
    proc ::unknown {args} {::outlast::keyword $args}
    proc ::param {args} {::outlast::keyword $args}
    proc ::isset {name} {expr {[::outlast::given [string tolower $name]] ne {} || [::outlast::namd_isset $name]}}
}

proc ::outlast::keyword {words} {
    variable given; variable started; variable withheld; variable catching_up; variable step; variable has_state
    set end [lsearch -glob $words #*]
    regexp {^([^=\s]*)\s*=?\s*(.*)$} [join [lrange $words 0 [expr {$end > 0 ? $end - 1 : "end"}]]] -> name value
    set name [string tolower $name]
    if {$value eq {}} {
        if {$started && $catching_up && $name in {firsttimestep numsteps}} {return $step}
        if {$name in $withheld && [info exists given($name)] && (!$started || $name ni {firsttimestep numsteps})} {
            return $given($name)
        }
        return [namd_unknown {*}$words]
    }
    if {!$started && $name in $withheld && [info exists given($name)]} {error "Multiple definitions of '$name'"}
    set given($name) $value
    if {$name in $has_state && [is_on $value]} {note hold $name}
    if {[file isfile $value]} {note read $name [file normalize $value]}
    if {$name eq "firsttimestep"} {set step $value}
    if {!$started} {
        if {$name in $withheld} return
    } elseif {$name eq "firsttimestep"} {
        if {$catching_up} return
        drop_restart_files
    } elseif {$name in {restartname restartfreq}} {
        return [note_restart_wishes]
    } elseif {$name in {dcdfile veldcdfile forcedcdfile xstfile}} {
        note hold $name
    }
    namd_unknown {*}$words
}

# They are named by their step, which is about to come again.
proc ::outlast::drop_restart_files {} {
    variable folder
    foreach name [glob -nocomplain -directory $folder restart.*] {file delete $name}
}

proc ::outlast::note_restart_wishes {} {
    set name [file normalize [given restartname [given outputname].restart]]
    note restart [given restartfreq 0] [is_on [given restartsave]] $name
}

proc ::outlast::gcd {a b} {
    expr {$b ? [gcd $b [expr {$a % $b}]] : $a}
}

proc ::outlast::complete_configuration {} {
    variable started; variable folder; variable wanted_interval; variable resume
    if {$started} return
    set started 1
    set cycle [given stepspercycle 20]
    set interval [gcd [expr {($wanted_interval + $cycle - 1) / $cycle * $cycle}] [given restartfreq 0]]
    # NAMD has room for only short names.
    set near $::outlast::folder_from_here
    namd_unknown restartname $near/restart
    namd_unknown restartfreq $interval
    namd_unknown restartsave yes
    note cycle $cycle
    note_restart_wishes
    foreach {kind ending} {dcd dcd veldcd veldcd forcedcd forcedcd xst xst} {
        note output $kind [file normalize [given ${kind}file [given outputname].$ending]]
    }
    if {[is_on [given colvars]]} {note output colvars [file normalize [given outputname].colvars.traj]}
    if {![info exists resume]} return
    foreach {name ending} {bincoordinates coor binvelocities vel extendedsystem xsc} {
        namd_unknown $name $near/resume.$ending
    }
    namd_unknown firsttimestep $resume(step)
    namd_unknown commotion yes
    if {$resume(by_numsteps)} {namd_unknown numsteps [given numsteps]}
    # The same seed would play the same noise again.
    if {[given seed] ne {}} {namd_unknown seed [expr {1 + ([given seed] + $resume(salt)) % 2147483646}]}
    if {[is_on [given colvars]] && !$resume(cv_from_tcl)} {namd_unknown colvarsinput $near/resume.colvars.state}
}

# As the command that is being skipped would have, so that later keywords count as changes.
proc ::outlast::start_up {} {
    if {![llength [info commands ::outlast::namd_startup]]} {namd_measure {}} else namd_startup
    hook
}

proc ::outlast::begin_stage {kind count} {
    variable stage; variable step; variable steps_before; variable catching_up; variable resume; variable cv_from_tcl
    set first $step
    set before $steps_before
    incr stage
    incr step $count
    incr steps_before $count
    if {$catching_up} {
        if {$stage < $resume(stage)} {return -1}
        if {$resume(step) <= $first || $resume(step) > $step} {error "the stages are not those of the checkpoint"}
        set catching_up 0
        if {$resume(cv_from_tcl)} {namd_cv load $::outlast::folder_from_here/resume.colvars.state}
        incr before [expr {$resume(step) - $first}]
        set first $resume(step)
    }
    note stage $stage $kind $first $step $before $cv_from_tcl \
        [given dcdfreq 0] [given veldcdfreq 0] [given forcedcdfreq 0]
    expr {$step - $first}
}

proc ::outlast::call {name words} {
    variable catching_up; variable has_run; variable cv_from_tcl
    if {$name in {callback measure checkpoint coorfile colvarvalue}} {note hold $name}
    if {$name eq "callback"} {return [namd_callback {*}$words]}
    complete_configuration
    if {$name eq "cv" && [string match config* [lindex $words 0]]} {
        set cv_from_tcl 1
        if {[lindex $words 0] eq "configfile"} {note read cv [file normalize [lindex $words 1]]}
    }
    set moves {reinitatoms reinitvels rescalevels output move moveallby checkpoint revert coorfile}
    set skipped [expr {$catching_up && ($name in $moves || $name eq "cv" && [lindex $words 0] in {load save})}]
    if {$name in {run minimize} && [string is integer -strict [lindex $words end]]} {
        set has_run 1
        set left [begin_stage $name [lindex $words end]]
        set skipped [expr {$left < 0}]
        if {$left != [lindex $words end]} {set words $left}
    }
    if {$skipped} {return [start_up]}
    set result [uplevel 2 [list ::outlast::namd_$name {*}$words]]
    hook
    return $result
}

# With no `run` or `minimize`, NAMD goes on to `numsteps` by itself.
proc ::outlast::finish {} {
    variable has_run; variable step; variable catching_up
    complete_configuration
    if {!$has_run} {
        begin_stage [expr {[is_on [given minimization]] ? "minimize" : "numsteps"}] [expr {[given numsteps $step] - $step}]
    }
    if {$catching_up} {error "the configuration ends before the stage of the checkpoint"}
}

foreach ::outlast::name {
    run minimize startup reinitatoms reinitvels rescalevels output measure move moveallby checkpoint revert coorfile
    callback cv colvarbias colvarvalue colvarfreq reloadCharges reloadGridforceGrid consForceConfig dumpbench
} {
    if {[llength [info commands ::$::outlast::name]]} {
        rename ::$::outlast::name ::outlast::namd_$::outlast::name
        proc ::$::outlast::name {args} "::outlast::call $::outlast::name \$args"
    }
}

rename ::source ::outlast::tcl_source
proc ::source {args} {
    ::outlast::note read source [file normalize [lindex $args end]]
    uplevel 1 [list ::outlast::tcl_source {*}$args]
}

::outlast::hook
