gpuops_fuzz_target(backup SOURCES fuzz/backup.c ../client/ctl/backup_file.c
                   LIBRARIES gpuops_safetensors)
